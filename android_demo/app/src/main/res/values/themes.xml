<?xml version="1.0" encoding="utf-8"?>
<resources>
    <style name="Theme.Platform" parent="android:Theme.Material.Light.NoActionBar" />

    <style name="Theme.Base" parent="Theme.Platform">
        <item name="android:colorAccent">@color/accent</item>
        <item name="android:colorBackgroundFloating">@color/surface</item>
        <item name="android:colorControlNormal">@color/text_secondary</item>
        <item name="android:statusBarColor">@color/background</item>
        <item name="android:windowBackground">@color/background</item>
        <item name="android:windowLightStatusBar">@bool/light</item>
    </style>

    <style name="Theme.Chat" parent="Theme.Base" />

    <!-- In dp, as the platform's own is: a toolbar has no room for larger text. -->
    <style name="Subtitle" parent="android:TextAppearance.Material.Widget.Toolbar.Subtitle">
        <item name="android:textColor">@color/text_secondary</item>
        <item name="android:textSize">14dp</item>
    </style>

    <style name="Body" parent="">
        <item name="android:layout_width">wrap_content</item>
        <item name="android:layout_height">wrap_content</item>
        <item name="android:lineSpacingMultiplier">1.15</item>
        <item name="android:textColor">@color/text</item>
        <item name="android:textSize">16sp</item>
    </style>

    <style name="Body.Bubble">
        <item name="android:maxWidth">560dp</item>
        <item name="android:paddingHorizontal">16dp</item>
        <item name="android:paddingVertical">11dp</item>
        <item name="android:textIsSelectable">true</item>
    </style>

    <style name="Body.Small">
        <item name="android:textColor">@color/text_secondary</item>
        <item name="android:textSize">14sp</item>
    </style>

    <style name="Body.Small.Figures">
        <item name="android:textSize">12sp</item>
    </style>
</resources>
