plugins {
    alias(libs.plugins.android.application) apply false
    // This also sets the version of the Kotlin that is built into the Android plugin.
    alias(libs.plugins.kotlin.jvm) apply false
}
