version: v2
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC, COMMENT_MESSAGE, COMMENT_ENUM, COMMENT_ENUM_VALUE, COMMENT_FIELD]
breaking:
  use: [FILE]
  ignore: [prefixgate/internal]
