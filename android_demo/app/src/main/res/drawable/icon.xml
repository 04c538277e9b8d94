<?xml version="1.0" encoding="utf-8"?>
<vector xmlns:android="http://schemas.android.com/apk/res/android"
    android:width="48dp"
    android:height="48dp"
    android:viewportWidth="48"
    android:viewportHeight="48">
    <path android:fillColor="#4285F4" android:pathData="M6,8 H42 V34 H20 L11,42 V34 H6 Z" />
    <path android:fillColor="#FFFFFF" android:pathData="M13,15 H35 V18 H13 Z M13,24 H28 V27 H13 Z" />
</vector>
