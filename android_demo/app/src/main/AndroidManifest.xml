<?xml version="1.0" encoding="utf-8"?>
<!-- It asks for no permission, so nothing that is typed can leave the phone. Only a URL for reports adds one. -->
<manifest xmlns:android="http://schemas.android.com/apk/res/android">
    <application
        android:name="mobilize.chat.ChatApplication"
        android:allowBackup="false"
        android:icon="@mipmap/launcher"
        android:label="@string/app_name"
        android:supportsRtl="true"
        android:theme="@style/Theme.Chat">

        <activity
            android:name="mobilize.chat.ChatActivity"
            android:exported="true"
            android:launchMode="singleTask"
            android:windowSoftInputMode="adjustResize">
            <intent-filter>
                <action android:name="android.intent.action.MAIN" />
                <category android:name="android.intent.category.LAUNCHER" />
            </intent-filter>
        </activity>
    </application>
</manifest>
