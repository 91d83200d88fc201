<?xml version="1.0" encoding="utf-8"?>
<resources>
    <bool name="light">false</bool>
    <color name="background">#111413</color>
    <color name="surface">#222826</color>
    <color name="text">#E3E6E3</color>
    <color name="text_secondary">#A5B0AB</color>
    <color name="outline">#454E4A</color>
    <color name="accent">#7FD8C2</color>
    <color name="on_accent">#00382E</color>
    <color name="notice">#1B3F37</color>
    <color name="error">#F2B8B5</color>
</resources>
