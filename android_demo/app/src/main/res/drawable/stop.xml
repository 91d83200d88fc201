<?xml version="1.0" encoding="utf-8"?>
<vector xmlns:android="http://schemas.android.com/apk/res/android"
    android:width="24dp"
    android:height="24dp"
    android:viewportWidth="24"
    android:viewportHeight="24">
    <path
        android:pathData="M9,9h6v6h-6z"
        android:strokeColor="@color/on_accent"
        android:strokeLineCap="round"
        android:strokeLineJoin="round"
        android:strokeWidth="6" />
</vector>
