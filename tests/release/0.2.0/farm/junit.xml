<?xml version='1.0' encoding='utf-8'?>
<testsuites name="mobilize" tests="2" failures="0" errors="0" skipped="0" time="0.681"><testsuite name="local" tests="2" errors="0" failures="0" skipped="0" time="0.681"><testcase name="cpu-int8.litertlm (cpu)" classname="local" time="0.343"><system-out>this computer: 2 logical cores, Linux-7.3.0-fc-v793, x86_64, 25.27 GB RAM
Prompt: 16; Prefill tok/s: 19,512; Decode tok/s: 5,548; First token s: 0.00174
Load: 0.00814 s cold (peak 64.5 MB), 0.00891 s warm, in the runtime alone
Peak memory: 68.2 MB: anonymous 10.2 MB, file-backed 58.0 MB, swap 0 B, GPU unknown
Predicted peak: 88.8 MB
Cores: 0-1</system-out></testcase><testcase name="cpu-f16.litertlm (cpu)" classname="local" time="0.338"><system-out>this computer: 2 logical cores, Linux-7.3.0-fc-v793, x86_64, 25.27 GB RAM
Prompt: 16; Prefill tok/s: 26,446; Decode tok/s: 6,717; First token s: 0.00135
Load: 0.00744 s cold (peak 63.8 MB), 0.00670 s warm, in the runtime alone
Peak memory: 67.3 MB: anonymous 9.6 MB, file-backed 57.8 MB, swap 0 B, GPU unknown
Predicted peak: 88.8 MB
Cores: 0-1</system-out></testcase></testsuite></testsuites>