"""What chats and batches share: a reply's options, its cached prefix, and its tokens and text."""
