plugins {
    alias(libs.plugins.android.application)
}

android {
    namespace = "edgelm.demo"
    compileSdk = 36

    defaultConfig {
        applicationId = "edgelm.demo"
        minSdk = 29
        targetSdk = 36
        versionCode = 1
        versionName = "0.1.0"
    }

    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_17
        targetCompatibility = JavaVersion.VERSION_17
    }
}

dependencies {
    implementation(project(":chat"))
    implementation(libs.litertlm)
}
