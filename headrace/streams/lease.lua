-- Renews a router's leases, and hands it the open streams whose lease has run out.
-- KEYS: the leases. ARGV: the streams' key prefix, a lease's length and an open stream's TTL in ms, then the ids.
-- Returns for each such stream its id, replica, turn, and the ms since a replica last wrote to it.
local prefix, ttl = ARGV[1], tonumber(ARGV[3])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local expiry = string.format('%d', now + ARGV[2])

local function renew(id)
  redis.call('ZADD', KEYS[1], expiry, id)
  local left = redis.call('PTTL', prefix .. id .. ':state')
  if left < ttl / 2 and redis.call('HEXISTS', prefix .. id .. ':state', 'done') == 0 then
    -- Short of the full TTL, which would look like a write.
    for _, key in ipairs({':state', ':log', ':ids'}) do redis.call('PEXPIRE', prefix .. id .. key, ttl * 3 / 4) end
  end
  return ttl - left
end

for i = 4, #ARGV do renew(ARGV[i]) end
local orphans = {}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', string.format('%d', now), 'LIMIT', 0, 4096)) do
  local version, done, replica, turn = unpack(redis.call('HMGET', prefix .. id .. ':state', 'v', 'done', 'replica', 'turn'))
  if version and not done then
    orphans[#orphans + 1] = {id, replica or '', turn or '0', renew(id)}
  else
    redis.call('ZREM', KEYS[1], id)
  end
end
redis.call('PEXPIRE', KEYS[1], ttl)
return orphans
