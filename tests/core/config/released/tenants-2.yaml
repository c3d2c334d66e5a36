# The second released format, in which a tenant may have an id. Never edit this file.
tenants:
  acme:
    id: f3a91c07d5e2b8461
    keys:
      - {id: k1, sha256: "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"}
    weight: 2.5
  globex:
    keys: []
  initech:
    id: null
    keys: []
