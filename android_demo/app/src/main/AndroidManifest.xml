<?xml version="1.0" encoding="utf-8"?>
<!-- It asks for no permission: nothing that is typed can leave the phone. -->
<manifest xmlns:android="http://schemas.android.com/apk/res/android">
    <application
        android:name="mobilize.chat.ChatApplication"
        android:allowBackup="false"
        android:icon="@mipmap/launcher"
        android:label="@string/app_name"
        android:supportsRtl="true"
        android:theme="@style/Theme.Chat">

        <!-- From Android 12, an app can open the vendor's GPU libraries only if it names them. -->
        <uses-native-library android:name="libvndksupport.so" android:required="false" />
        <uses-native-library android:name="libOpenCL.so" android:required="false" />
        <uses-native-library android:name="libOpenCL-pixel.so" android:required="false" />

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
