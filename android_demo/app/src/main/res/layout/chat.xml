<?xml version="1.0" encoding="utf-8"?>
<LinearLayout xmlns:android="http://schemas.android.com/apk/res/android"
    android:id="@+id/screen"
    android:layout_width="match_parent"
    android:layout_height="match_parent"
    android:fitsSystemWindows="true"
    android:orientation="vertical">

    <LinearLayout style="@style/Row">
        <Button
            android:id="@+id/bundle"
            style="@style/Action"
            android:layout_width="0dp"
            android:layout_weight="1"
            android:ellipsize="middle"
            android:singleLine="true" />
        <RadioGroup
            android:id="@+id/processor"
            style="@style/Wrapped"
            android:orientation="horizontal">
            <RadioButton android:id="@+id/cpu" style="@style/Wrapped" android:saveEnabled="false" android:text="@string/cpu" />
            <RadioButton android:id="@+id/gpu" style="@style/Wrapped" android:saveEnabled="false" android:text="@string/gpu" />
        </RadioGroup>
    </LinearLayout>

    <LinearLayout style="@style/Row">
        <Button android:id="@+id/new_chat" style="@style/Action" android:text="@string/new_chat" />
        <Button android:id="@+id/benchmark" style="@style/Action" android:text="@string/benchmark" />
        <Button android:id="@+id/settings" style="@style/Action" android:text="@string/settings" />
        <Button android:id="@+id/more" style="@style/Action" android:text="@string/more" />
    </LinearLayout>

    <ScrollView
        android:id="@+id/scroll"
        android:layout_width="match_parent"
        android:layout_height="0dp"
        android:layout_weight="1">
        <LinearLayout
            android:id="@+id/turns"
            android:layout_width="match_parent"
            android:layout_height="wrap_content"
            android:orientation="vertical" />
    </ScrollView>

    <TextView
        android:id="@+id/problem"
        style="@style/Row"
        android:accessibilityLiveRegion="polite"
        android:minHeight="48dp"
        android:textColor="?android:attr/colorError" />

    <LinearLayout style="@style/Row">
        <TextView android:id="@+id/attachments" style="@style/Note" />
        <Button android:id="@+id/detach" style="@style/Action" android:text="@string/detach" />
    </LinearLayout>

    <LinearLayout style="@style/Row">
        <TextView android:id="@+id/status" style="@style/Note" android:layout_width="0dp" android:layout_weight="1" />
        <Button android:id="@+id/photo" style="@style/Action" android:text="@string/photo" />
        <Button android:id="@+id/record" style="@style/Action" android:text="@string/record" />
    </LinearLayout>

    <LinearLayout style="@style/Row">
        <EditText
            android:id="@+id/draft"
            android:layout_width="0dp"
            android:layout_height="wrap_content"
            android:layout_weight="1"
            android:hint="@string/message"
            android:imeOptions="flagNoFullscreen"
            android:importantForAutofill="no"
            android:inputType="textMultiLine|textCapSentences"
            android:maxLines="4"
            android:saveEnabled="false" />
        <Button android:id="@+id/send" style="@style/Action" android:text="@string/send" />
        <Button android:id="@+id/stop" style="@style/Action" android:text="@string/stop" />
    </LinearLayout>
</LinearLayout>
