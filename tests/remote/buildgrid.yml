server:
  - !channel
    address: "127.0.0.1:0"
    insecure-mode: true

authorization:
  method: none

thread-pool-size: 100

connections:
  - !sql-connection &sql
    connection-string: !expand-vars $DATABASE_URL
    pool-size: 10

storages:
  - !remote-storage &storage
    url: !expand-vars $CACHE_URL
    instance-name: ""

caches:
  - !remote-action-cache &cache
    url: !expand-vars $CACHE_URL
    instance-name: ""

schedulers:
  - !sql-scheduler &scheduler
    sql: *sql
    storage: *storage
    action-cache: *cache
    poll-interval: 0.2
    assigners:
      - !priority-age-assigner
        interval: 0.2
        failure-backoff: 0.5
    property-set: !dynamic-property-set
      match-property-keys: [pool]

instances:
  - name: ""
    services:
      - !execution
        scheduler: *scheduler
      - !cas
        storage: *storage
      - !bytestream
        storage: *storage
      - !action-cache
        cache: *cache
