<?xml version="1.0" encoding="utf-8"?>
<resources>
    <style name="Theme.Platform" parent="android:Theme.Material.NoActionBar" />
</resources>
