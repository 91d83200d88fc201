<?xml version='1.0' encoding='utf-8'?>
<testsuites name="mobilize" tests="2" failures="0" errors="0" skipped="0" time="0.609"><testsuite name="local" tests="2" errors="0" failures="0" skipped="0" time="0.609"><testcase name="cpu-int8.litertlm (cpu)" classname="local" time="0.327"><system-out>this computer: 2 logical cores, Linux-7.3.0-fc-v793, x86_64, 25.27 GB RAM
Prompt: 16; Prefill tok/s: 2,920; Decode tok/s: 1,108; First token s: 0.00685
Load: 0.00853 s cold (peak 62.6 MB), 0.00830 s warm
Peak memory: 66.5 MB: anonymous 9.2 MB, file-backed 57.1 MB, swap 0 B, GPU unknown
Predicted peak: 68.8 MB</system-out></testcase><testcase name="cpu-f16.litertlm (cpu)" classname="local" time="0.282"><system-out>this computer: 2 logical cores, Linux-7.3.0-fc-v793, x86_64, 25.27 GB RAM
Prompt: 16; Prefill tok/s: 6,582; Decode tok/s: 1,651; First token s: 0.00393
Load: 0.0109 s cold (peak 62.4 MB), 0.00896 s warm
Peak memory: 66.1 MB: anonymous 9.0 MB, file-backed 57.1 MB, swap 0 B, GPU unknown
Predicted peak: 68.9 MB</system-out></testcase></testsuite></testsuites>