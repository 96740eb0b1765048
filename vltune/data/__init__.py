"""From the files that people bring to samples: chats about some images."""
