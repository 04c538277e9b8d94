<?xml version="1.0" encoding="utf-8"?>
<resources>
    <string name="name">edge-lm</string>
    <string name="choose_bundle">Choose a bundle</string>
    <string name="add_bundle">Add a bundle…</string>
    <string name="delete_bundle">Delete %1$s</string>
    <string name="cpu">CPU</string>
    <string name="gpu">GPU</string>
    <string name="new_chat">New chat</string>
    <string name="more">More</string>
    <string name="chats">Earlier chats</string>
    <string name="delete_chat">Delete this chat</string>
    <string name="confirm">%1$s?</string>
    <string name="settings">Settings</string>
    <string name="system">System message</string>
    <string name="temperature">Temperature</string>
    <string name="top_k">Top-k</string>
    <string name="top_p">Top-p</string>
    <string name="context">Context in tokens, up to the bundle’s own. By default at most 4096.</string>
    <string name="by_default">The bundle’s own</string>
    <string name="save">Save</string>
    <string name="close">Close</string>
    <string name="load_anyway">Load anyway</string>
    <string name="benchmark">Benchmark</string>
    <string name="photo">Photo</string>
    <string name="record">Record</string>
    <string name="detach">Remove</string>
    <string name="message">Message</string>
    <string name="send">Send</string>
    <string name="stop">Stop</string>
    <string name="no_microphone">To record, allow this app the microphone in Settings.</string>
    <string name="no_picker">This device has no file picker.</string>
</resources>
