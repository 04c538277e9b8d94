<?xml version="1.0" encoding="utf-8"?>
<resources>
    <bool name="is_day">true</bool>

    <style name="Demo" parent="android:Theme.DeviceDefault.DayNight">
        <item name="android:windowActionBar">false</item>
        <item name="android:windowNoTitle">true</item>
        <item name="android:statusBarColor">?android:attr/colorBackground</item>
        <item name="android:windowLightStatusBar">@bool/is_day</item>
    </style>

    <style name="Row">
        <item name="android:layout_width">match_parent</item>
        <item name="android:layout_height">wrap_content</item>
        <item name="android:gravity">center_vertical</item>
        <item name="android:paddingHorizontal">12dp</item>
    </style>

    <style name="Wrapped">
        <item name="android:layout_width">wrap_content</item>
        <item name="android:layout_height">wrap_content</item>
    </style>

    <style name="Action" parent="android:Widget.DeviceDefault.Button.Borderless.Colored">
        <item name="android:layout_width">wrap_content</item>
        <item name="android:layout_height">wrap_content</item>
        <item name="android:minWidth">64dp</item>
        <item name="android:textAllCaps">false</item>
    </style>

    <style name="Note" parent="Wrapped">
        <item name="android:textColor">?android:attr/textColorSecondary</item>
        <item name="android:textSize">12sp</item>
    </style>

    <style name="Field">
        <item name="android:layout_width">match_parent</item>
        <item name="android:layout_height">wrap_content</item>
        <item name="android:hint">@string/by_default</item>
        <item name="android:importantForAutofill">no</item>
    </style>

    <style name="Said" parent="Wrapped">
        <item name="android:saveEnabled">false</item>
        <item name="android:textColor">?android:attr/textColorPrimary</item>
        <item name="android:textIsSelectable">true</item>
        <item name="android:textSize">16sp</item>
    </style>
</resources>
