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
    implementation(libs.gson)
    testImplementation(libs.junit)
    testImplementation(kotlin("test-junit"))
}

// `make test-android` puts the bundles, LiteRT-LM's library and the bridge there.
tasks.test {
    val folder = rootDir.resolve("../build/android/inputs").path
    systemProperty("inputs", folder)
    systemProperty("java.library.path", folder)
}
