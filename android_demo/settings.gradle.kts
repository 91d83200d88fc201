pluginManagement {
    repositories {
        google()
        mavenCentral()
    }
}

dependencyResolutionManagement {
    repositories {
        google()
        mavenCentral()
        maven(url = file("maven")) // `mobilize library --out android_demo/maven` writes it
    }
}

rootProject.name = "mobilize-chat"
include(":app")
