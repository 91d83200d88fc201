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
    }

    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_17
        targetCompatibility = JavaVersion.VERSION_17
    }
}

dependencies {
    implementation("mobilize:mobilize-android:0.3.0")
}
