"""What a benchmark measured: the result file, comparing two runs, and the reports. Nothing here needs a device."""
