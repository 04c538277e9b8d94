plugins {
    alias(libs.plugins.android.application)
}

// The bridge calls LiteRT-LM's C API, so the engine comes from its Android wheel.
val engineWheel = layout.buildDirectory.dir("engine/wheel").get().asFile
val engineLibraries = layout.buildDirectory.dir("engine/libraries").get().asFile
val engineVersion = libs.versions.litertlm.get()

val downloadEngine = tasks.register<Exec>("downloadEngine") {
    inputs.property("version", engineVersion)
    outputs.dir(engineWheel)
    executable(providers.gradleProperty("python").getOrElse("python3"))
    args("-m", "pip", "install", "--upgrade", "--no-deps", "--only-binary", ":all:", "--platform", "android_23_arm64_v8a")
    args("--target", engineWheel.path, "litert-lm-api==$engineVersion")
}

val copyEngine = tasks.register<Copy>("copyEngine") {
    dependsOn(downloadEngine)
    from(engineWheel.resolve("litert_lm/liblitert-lm.so"))
    into(engineLibraries.resolve("arm64-v8a"))
}

android {
    namespace = "edgelm.demo"
    compileSdk = 36

    defaultConfig {
        applicationId = "edgelm.demo"
        minSdk = 29
        targetSdk = 36
        versionCode = 2
        versionName = "0.3.0"
        ndk.abiFilters.add("arm64-v8a")
        externalNativeBuild.cmake.arguments.add("-DENGINE_DIR=${engineLibraries.invariantSeparatorsPath}")
    }

    externalNativeBuild.cmake.path = file("../bridge/CMakeLists.txt")
    sourceSets.getByName("main").jniLibs.directories.add(engineLibraries.path)

    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_17
        targetCompatibility = JavaVersion.VERSION_17
    }
}

tasks.named("preBuild") { dependsOn(copyEngine) }

dependencies {
    implementation(project(":chat"))
}
