<?xml version="1.0" encoding="utf-8"?>
<ripple xmlns:android="http://schemas.android.com/apk/res/android" android:color="?android:colorControlHighlight">
    <item>
        <inset android:inset="4dp">
            <shape android:shape="oval">
                <solid android:color="@color/action" />
            </shape>
        </inset>
    </item>
</ripple>
