<?xml version="1.0" encoding="utf-8"?>
<ScrollView xmlns:android="http://schemas.android.com/apk/res/android"
    android:layout_width="match_parent"
    android:layout_height="wrap_content">

    <LinearLayout
        android:layout_width="match_parent"
        android:layout_height="wrap_content"
        android:orientation="vertical"
        android:padding="20dp">
        <TextView style="@style/Note" android:labelFor="@+id/system" android:text="@string/system" />
        <EditText android:id="@id/system" style="@style/Field" android:inputType="textMultiLine|textCapSentences" android:maxLines="6" />
        <TextView style="@style/Note" android:labelFor="@+id/temperature" android:text="@string/temperature" />
        <EditText android:id="@id/temperature" style="@style/Field" android:inputType="numberDecimal" android:digits="0123456789.," />
        <TextView style="@style/Note" android:labelFor="@+id/top_k" android:text="@string/top_k" />
        <EditText android:id="@id/top_k" style="@style/Field" android:inputType="number" />
        <TextView style="@style/Note" android:labelFor="@+id/top_p" android:text="@string/top_p" />
        <EditText android:id="@id/top_p" style="@style/Field" android:inputType="numberDecimal" android:digits="0123456789.," />
        <TextView style="@style/Note" android:labelFor="@+id/context" android:text="@string/context" />
        <EditText android:id="@id/context" style="@style/Field" android:inputType="number" />
        <TextView
            android:id="@+id/mistake"
            style="@style/Wrapped"
            android:accessibilityLiveRegion="polite"
            android:textColor="?android:attr/colorError" />
    </LinearLayout>
</ScrollView>
