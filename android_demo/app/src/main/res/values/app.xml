<?xml version="1.0" encoding="utf-8"?>
<!-- `mobilize app` writes its own version of this file, and of raw/system_message.txt. -->
<resources>
    <string name="app_name" translatable="false">Mobilize Chat</string>
    <bool name="offers_tools">true</bool>
    <bool name="offers_picker">true</bool>
    <bool name="greedy">false</bool>
    <!-- 1 for none, or 0 for the bundle's own. -->
    <string name="repetition_penalty" translatable="false">0</string>
    <!-- The app's own bundle: its file name, and the folder on the phone where `mobilize push` puts it. -->
    <string name="bundle_name" translatable="false">model.litertlm</string>
    <string name="pushed_folder" translatable="false">/data/local/tmp/mobilize/models</string>
    <!-- If it is installed with the app instead: the storage that its first load takes. -->
    <string name="setup_bytes" translatable="false">0</string>
    <!-- Reports also need the permission INTERNET. -->
    <string name="report_url" translatable="false" />
    <string name="privacy_url" translatable="false" />
</resources>
