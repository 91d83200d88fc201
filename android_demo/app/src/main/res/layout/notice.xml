<?xml version="1.0" encoding="utf-8"?>
<merge xmlns:android="http://schemas.android.com/apk/res/android">

    <TextView
        android:id="@+id/notice_text"
        style="@style/Body.Small"
        android:accessibilityLiveRegion="polite"
        android:ellipsize="end"
        android:maxLines="6"
        android:paddingVertical="12dp"
        android:textColor="@color/text" />

    <ProgressBar
        android:id="@+id/notice_progress"
        style="?android:progressBarStyleHorizontal"
        android:layout_width="match_parent"
        android:layout_height="wrap_content"
        android:layout_marginBottom="8dp" />

    <LinearLayout
        android:layout_width="wrap_content"
        android:layout_height="wrap_content"
        android:layout_gravity="end">

        <Button
            android:id="@+id/notice_pick"
            style="?android:buttonBarButtonStyle"
            android:layout_width="wrap_content"
            android:layout_height="wrap_content"
            android:text="@string/pick"
            android:textAllCaps="false" />

        <Button
            android:id="@+id/notice_load"
            style="?android:buttonBarButtonStyle"
            android:layout_width="wrap_content"
            android:layout_height="wrap_content"
            android:textAllCaps="false" />

        <Button
            android:id="@+id/notice_new_chat"
            style="?android:buttonBarButtonStyle"
            android:layout_width="wrap_content"
            android:layout_height="wrap_content"
            android:text="@string/new_chat"
            android:textAllCaps="false" />
    </LinearLayout>
</merge>
