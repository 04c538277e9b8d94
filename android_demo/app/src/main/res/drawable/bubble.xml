<?xml version="1.0" encoding="utf-8"?>
<shape xmlns:android="http://schemas.android.com/apk/res/android">
    <solid android:color="#334285F4" />
    <corners android:radius="14dp" />
</shape>
