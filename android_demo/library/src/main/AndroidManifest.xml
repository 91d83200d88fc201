<?xml version="1.0" encoding="utf-8"?>
<!-- What the library adds to an app's manifest. It asks for no permission. -->
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="mobilize.android">
    <application>
        <!-- From Android 12, an app can open the vendor's GPU libraries only if it names them. -->
        <uses-native-library android:name="libvndksupport.so" android:required="false" />
        <uses-native-library android:name="libOpenCL.so" android:required="false" />
        <uses-native-library android:name="libOpenCL-pixel.so" android:required="false" />

        <!-- Only the system may start it. -->
        <service
            android:name="mobilize.android.internal.delivery.DownloadJob"
            android:exported="false"
            android:permission="android.permission.BIND_JOB_SERVICE" />
    </application>
</manifest>
