<?xml version="1.0" encoding="utf-8"?>
<resources>
    <bool name="light">true</bool>
    <color name="background">#FCFCFA</color>
    <color name="surface">#EDF0ED</color>
    <color name="text">#191C1B</color>
    <color name="text_secondary">#56605C</color>
    <color name="outline">#C3CAC6</color>
    <color name="accent">#0B6B5B</color>
    <color name="on_accent">#FFFFFF</color>
    <color name="notice">#D5EFE7</color>
    <color name="error">#B3261E</color>
</resources>
