<?xml version="1.0" encoding="utf-8"?>
<LinearLayout xmlns:android="http://schemas.android.com/apk/res/android"
    android:layout_width="match_parent"
    android:layout_height="wrap_content"
    android:orientation="vertical"
    android:padding="12dp">

    <ImageView
        android:id="@+id/picture"
        style="@style/Wrapped"
        android:layout_gravity="end"
        android:adjustViewBounds="true"
        android:contentDescription="@string/photo"
        android:maxHeight="160dp" />
    <TextView android:id="@+id/attached" style="@style/Note" android:layout_gravity="end" />
    <TextView
        android:id="@+id/prompt"
        style="@style/Said"
        android:layout_gravity="end"
        android:layout_marginStart="48dp"
        android:layout_marginBottom="12dp"
        android:background="@drawable/bubble"
        android:padding="10dp" />
    <TextView android:id="@+id/thoughts" style="@style/Note" android:textStyle="italic" />
    <TextView android:id="@+id/reply" style="@style/Said" />
    <TextView android:id="@+id/footnote" style="@style/Note" />
</LinearLayout>
