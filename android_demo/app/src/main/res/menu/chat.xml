<?xml version="1.0" encoding="utf-8"?>
<menu xmlns:android="http://schemas.android.com/apk/res/android">
    <item
        android:id="@+id/new_chat"
        android:icon="@drawable/new_chat"
        android:showAsAction="ifRoom"
        android:title="@string/new_chat" />
    <item
        android:id="@+id/pick"
        android:title="@string/pick" />
    <item
        android:id="@+id/use_gpu"
        android:checkable="true"
        android:title="@string/use_gpu" />
    <item
        android:id="@+id/privacy"
        android:title="@string/privacy" />
</menu>
