"""What is known of each model family: names, shapes and the MTP head. One file a family."""
