<?xml version="1.0" encoding="utf-8"?>
<vector xmlns:android="http://schemas.android.com/apk/res/android"
    android:width="56dp"
    android:height="56dp"
    android:viewportWidth="24"
    android:viewportHeight="24">
    <path
        android:pathData="M4,4h16v13h-12l-4,4zM8,9h8M8,12.5h5"
        android:strokeColor="@color/accent"
        android:strokeLineCap="round"
        android:strokeLineJoin="round"
        android:strokeWidth="1.3" />
</vector>
