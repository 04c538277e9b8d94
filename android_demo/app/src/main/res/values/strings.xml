<?xml version="1.0" encoding="utf-8"?>
<resources>
    <string name="name">edge-lm</string>
    <string name="choose_bundle">Choose a bundle</string>
    <string name="add_bundle">Add a bundle…</string>
    <string name="delete_bundle">Delete %1$s</string>
    <string name="cpu">CPU</string>
    <string name="gpu">GPU</string>
    <string name="new_chat">New chat</string>
    <string name="photo">Photo</string>
    <string name="record">Record</string>
    <string name="detach">Remove</string>
    <string name="message">Message</string>
    <string name="send">Send</string>
    <string name="stop">Stop</string>
    <string name="no_microphone">To record, allow this app the microphone in Settings.</string>
    <string name="no_picker">This device has no file picker.</string>
</resources>
