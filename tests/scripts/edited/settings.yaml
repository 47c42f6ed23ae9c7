width: 24
