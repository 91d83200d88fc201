<?xml version="1.0" encoding="utf-8"?>
<LinearLayout xmlns:android="http://schemas.android.com/apk/res/android"
    android:id="@+id/screen"
    android:layout_width="match_parent"
    android:layout_height="match_parent"
    android:orientation="vertical">

    <Toolbar
        android:id="@+id/toolbar"
        android:layout_width="match_parent"
        android:layout_height="wrap_content"
        android:minHeight="?android:actionBarSize"
        android:paddingVertical="4dp"
        android:subtitleTextAppearance="@style/Subtitle"
        android:title="@string/app_name"
        android:titleTextColor="@color/text" />

    <FrameLayout
        android:layout_width="match_parent"
        android:layout_height="0dp"
        android:layout_weight="1">

        <LinearLayout
            android:id="@+id/empty"
            android:layout_width="wrap_content"
            android:layout_height="wrap_content"
            android:layout_gravity="center"
            android:gravity="center"
            android:orientation="vertical"
            android:paddingHorizontal="48dp">

            <TextView
                style="@style/Body"
                android:drawablePadding="12dp"
                android:drawableTop="@drawable/bubble"
                android:text="@string/empty_title"
                android:textSize="22sp" />

            <TextView
                android:id="@+id/empty_text"
                style="@style/Body.Small"
                android:layout_marginTop="8dp"
                android:gravity="center"
                android:text="@string/empty_text" />
        </LinearLayout>

        <mobilize.chat.TranscriptView
            android:id="@+id/transcript"
            android:layout_width="match_parent"
            android:layout_height="match_parent"
            android:fadingEdgeLength="16dp"
            android:requiresFadingEdge="vertical" />
    </FrameLayout>

    <mobilize.chat.NoticeView
        android:id="@+id/notice"
        android:layout_width="match_parent"
        android:layout_height="wrap_content"
        android:layout_marginHorizontal="12dp"
        android:layout_marginTop="4dp"
        android:background="@drawable/notice"
        android:orientation="vertical"
        android:paddingHorizontal="16dp" />

    <LinearLayout
        android:layout_width="match_parent"
        android:layout_height="wrap_content"
        android:layout_marginHorizontal="12dp"
        android:layout_marginVertical="8dp"
        android:background="@drawable/composer"
        android:orientation="vertical">

        <EditText
            android:id="@+id/input"
            style="@style/Body"
            android:layout_width="match_parent"
            android:background="@null"
            android:hint="@string/message_hint"
            android:imeOptions="flagNoFullscreen"
            android:importantForAutofill="no"
            android:inputType="textMultiLine|textCapSentences"
            android:maxLength="100000"
            android:maxLines="@integer/input_lines"
            android:minHeight="48dp"
            android:paddingHorizontal="18dp"
            android:paddingTop="10dp"
            android:textColorHint="@color/text_secondary" />

        <LinearLayout
            android:layout_width="match_parent"
            android:layout_height="wrap_content"
            android:gravity="center_vertical"
            android:paddingBottom="2dp"
            android:paddingEnd="4dp"
            android:paddingStart="18dp">

            <Switch
                android:id="@+id/think"
                style="@style/Body.Small"
                android:minHeight="48dp"
                android:switchPadding="6dp"
                android:text="@string/think" />

            <TextView
                android:id="@+id/context"
                style="@style/Body.Small.Figures"
                android:layout_width="0dp"
                android:layout_marginHorizontal="8dp"
                android:layout_weight="1"
                android:gravity="end" />

            <ImageButton
                android:id="@+id/action"
                android:layout_width="48dp"
                android:layout_height="48dp"
                android:background="@drawable/action"
                android:contentDescription="@string/send"
                android:src="@drawable/send" />
        </LinearLayout>
    </LinearLayout>
</LinearLayout>
