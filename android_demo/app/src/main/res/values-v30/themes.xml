<?xml version="1.0" encoding="utf-8"?>
<resources>
    <!-- From Android 11, the app draws behind the system's bars: see EdgeToEdge.java. -->
    <style name="Theme.Chat" parent="Theme.Base">
        <item name="android:navigationBarColor">@android:color/transparent</item>
        <item name="android:statusBarColor">@android:color/transparent</item>
        <item name="android:windowLayoutInDisplayCutoutMode">always</item>
        <item name="android:windowLightNavigationBar">@bool/light</item>
    </style>
</resources>
