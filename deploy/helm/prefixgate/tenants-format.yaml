# What a tenants file may hold, for templates/_tenants.tpl. A test compares it with the services'.
#
#   fields, required   a mapping with these keys       text     a pattern to match
#   names, each        a mapping from names            number   whole or any, from least to most
#   items, notEmpty    a list                          blank    it may be null
required: [tenants]
fields:
  admin_keys: &keys
    blank: true
    items:
      required: [id, sha256]
      fields:
        id: &word {text: "(?s).", must: not be empty}
        sha256:
          text: '^[\s\pZ]*[0-9a-fA-F]{64}[\s\pZ]*$'
          must: be the SHA-256 of the API key, as 64 hex digits
  tenants:
    blank: true
    names: "^[a-z0-9][a-z0-9-]{0,62}$"
    must: be 1 to 63 lower-case letters, digits and hyphens, not starting with a hyphen
    each:
      required: [keys]
      fields:
        id:
          text: "^f[0-9a-f]{16}$"
          blank: true
          must: be the letter f and 16 hex digits, in lower case, as `tenant add` writes it
        keys: *keys
        weight: {number: any, least: 0.001, most: 1000000, must: "be from 0.001 to 1000000"}
        reserved_tokens_per_worker: &count
          {number: whole, least: 0, most: 9007199254740991, must: "be a whole number, 0 or more"}
        max_cached_tokens_per_worker: {<<: *count, blank: true}
        idle_ttl_seconds: {number: any, least: 5.0e-324, blank: true, must: be a number above 0}
        max_concurrent_requests_per_gateway: &limit
          {<<: *count, least: 1, blank: true, must: be a whole number above 0}
        tokens_per_minute_per_gateway: *limit
  public_prefixes:
    blank: true
    items:
      required: [name, messages]
      fields:
        name: *word
        messages:
          notEmpty: true
          items:
            required: [role, content]
            fields:
              role: *word
              content: {text: "", must: be text}
