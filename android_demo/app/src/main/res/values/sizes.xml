<?xml version="1.0" encoding="utf-8"?>
<resources>
    <integer name="input_lines">1</integer>
</resources>
