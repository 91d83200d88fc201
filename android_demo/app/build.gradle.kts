// For Android Studio. `mobilize app` builds the same sources without Gradle.
plugins {
    id("com.android.application") version "8.13.0"
}

android {
    namespace = "mobilize.chat"
    compileSdk = 36

    defaultConfig {
        applicationId = "mobilize.chat"
        minSdk = 26
        targetSdk = 36
        versionCode = 1
        ndk { abiFilters += "arm64-v8a" }
    }

    androidResources { noCompress += "litertlm" }
    sourceSets["main"].java.srcDir("../library/src/main/java")
    externalNativeBuild { cmake { path = file("../library/src/main/cpp/CMakeLists.txt") } }
}
