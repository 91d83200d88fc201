<?xml version="1.0" encoding="utf-8"?>
<FrameLayout xmlns:android="http://schemas.android.com/apk/res/android"
    android:layout_width="match_parent"
    android:layout_height="wrap_content"
    android:paddingHorizontal="20dp">

    <EditText
        android:id="@+id/comment"
        android:layout_width="match_parent"
        android:layout_height="wrap_content"
        android:hint="@string/report_comment"
        android:inputType="textMultiLine|textCapSentences"
        android:maxLength="2000"
        android:maxLines="4"
        android:minHeight="48dp" />
</FrameLayout>
