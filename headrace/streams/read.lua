-- Returns up to ARGV[2] events from the log id ARGV[1] on, after the last seq if the stream has ended, else -1.
-- KEYS: state, log, ids. Returns nil for an unknown stream.
local version, done, last = unpack(redis.call('HMGET', KEYS[1], 'v', 'done', 'last'))
if not version then return nil end
local reply = {done and tonumber(last) or -1}
for i, entry in ipairs(redis.call('XRANGE', KEYS[2], ARGV[1], '+', 'COUNT', ARGV[2])) do
  reply[i + 1] = entry[2][2]
end
return reply
