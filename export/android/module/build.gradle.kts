// An Android library with the client and one model. In the app's settings.gradle.kts:
//     include(":renn")
//     project(":renn").projectDir = file("path/to/bundle/android")

import org.jetbrains.kotlin.gradle.dsl.JvmTarget

plugins {
    id("com.android.library")
    // The Android Gradle plugin compiles Kotlin itself from version 9. Before that, add:
    // id("org.jetbrains.kotlin.android")
}

android {
    namespace = "renn.android" // Android requires a dot in it. The Kotlin packages do not depend on it.
    compileSdk = 35
    defaultConfig {
        minSdk = 28 // for ImageDecoder
    }
    // A target instead of a toolchain: a toolchain requires one exact JDK version, and a target accepts any JDK that
    // runs Gradle.
    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_17
        targetCompatibility = JavaVersion.VERSION_17
    }
}

// Version 9 of the plugin takes this from compileOptions. Earlier versions need it explicitly.
kotlin {
    compilerOptions {
        jvmTarget.set(JvmTarget.JVM_17)
    }
}

dependencies {
    // LiteRT 1.4 is the maintained release line for InterpreterApi.
    api("com.google.ai.edge.litert:litert:1.4.2")
}
