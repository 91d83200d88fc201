<?xml version="1.0" encoding="utf-8"?>
<!-- `mobilize app` writes its own version of this file. -->
<resources>
    <string name="app_name" translatable="false">Mobilize Chat</string>
    <!-- The app's own bundle: its file name, and the folder on the phone where `mobilize push` puts it. -->
    <string name="bundle_name" translatable="false">model.litertlm</string>
    <string name="pushed_folder" translatable="false">/data/local/tmp/mobilize/models</string>
    <!-- Whether it is in the APK instead, as assets/model.litertlm. -->
    <bool name="bundle_embedded">false</bool>
</resources>
