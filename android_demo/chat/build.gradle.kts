import org.jetbrains.kotlin.gradle.dsl.JvmTarget

plugins {
    alias(libs.plugins.kotlin.jvm)
}

java {
    sourceCompatibility = JavaVersion.VERSION_17
    targetCompatibility = JavaVersion.VERSION_17
}

kotlin {
    compilerOptions.jvmTarget.set(JvmTarget.JVM_17)
}

dependencies {
    testImplementation(libs.gson)
    testImplementation(libs.jna)
    testImplementation(libs.junit)
    testImplementation(kotlin("test-junit"))
}

// `make test-android` puts the bundles and LiteRT-LM's library there.
tasks.test {
    systemProperty("inputs", rootDir.resolve("../build/android/inputs").path)
}
