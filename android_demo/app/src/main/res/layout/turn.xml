<?xml version="1.0" encoding="utf-8"?>
<merge xmlns:android="http://schemas.android.com/apk/res/android">

    <TextView
        android:id="@+id/message"
        style="@style/Body.Bubble"
        android:layout_gravity="end"
        android:layout_marginBottom="8dp"
        android:layout_marginStart="48dp"
        android:layout_marginTop="8dp"
        android:background="@drawable/user_bubble"
        android:textColor="@color/on_accent"
        android:textColorHighlight="#66888888" />

    <TextView
        android:id="@+id/fold"
        style="@style/Body.Small"
        android:background="?android:selectableItemBackground"
        android:drawablePadding="4dp"
        android:gravity="center_vertical"
        android:minHeight="48dp"
        android:paddingHorizontal="6dp" />

    <TextView
        android:id="@+id/thought"
        style="@style/Body.Small"
        android:layout_marginBottom="12dp"
        android:layout_marginEnd="32dp"
        android:layout_marginStart="6dp"
        android:textIsSelectable="true"
        android:textStyle="italic" />

    <TextView
        android:id="@+id/calls"
        style="@style/Body.Small.Figures"
        android:layout_marginBottom="8dp"
        android:background="@drawable/outlined"
        android:fontFamily="monospace"
        android:paddingHorizontal="12dp"
        android:paddingVertical="8dp"
        android:textIsSelectable="true" />

    <TextView
        android:id="@+id/answer"
        style="@style/Body.Bubble"
        android:layout_marginEnd="32dp"
        android:background="@drawable/model_bubble" />

    <ProgressBar
        android:id="@+id/waiting"
        android:layout_width="20dp"
        android:layout_height="20dp"
        android:layout_margin="8dp"
        android:contentDescription="@string/answering" />

    <TextView
        android:id="@+id/problem"
        style="@style/Body.Small"
        android:layout_margin="6dp"
        android:textColor="@color/error"
        android:textIsSelectable="true" />

    <LinearLayout
        android:id="@+id/footer"
        android:layout_width="match_parent"
        android:layout_height="wrap_content"
        android:gravity="center_vertical">

        <ImageButton
            android:id="@+id/copy"
            android:layout_width="48dp"
            android:layout_height="48dp"
            android:background="?android:selectableItemBackgroundBorderless"
            android:contentDescription="@string/copy"
            android:src="@drawable/copy" />

        <ImageButton
            android:id="@+id/report"
            android:layout_width="48dp"
            android:layout_height="48dp"
            android:background="?android:selectableItemBackgroundBorderless"
            android:contentDescription="@string/report"
            android:src="@drawable/report" />

        <TextView
            android:id="@+id/stats"
            style="@style/Body.Small.Figures" />
    </LinearLayout>
</merge>
