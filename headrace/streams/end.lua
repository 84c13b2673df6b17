-- Ends a stream for someone who is not its writer, and fences the writer off. Does nothing if it has ended.
-- KEYS: state, log, ids. ARGV: the TTL, the channel, and the event, with -1 for the numbers known only here.
local last, done = unpack(redis.call('HMGET', KEYS[1], 'last', 'done'))
if not last or done then return end
local event = ARGV[3]:gsub('"seq":%-1', '"seq":' .. last + 1, 1)
event = event:gsub('"completion_tokens":%-1', '"completion_tokens":' .. redis.call('STRLEN', KEYS[3]) / 4, 1)
redis.call('XADD', KEYS[2], string.format('%d-0', last + 2), 'event', event)
redis.call('HSET', KEYS[1], 'last', last + 1, 'attempt', '', 'done', 1)
redis.call('PUBLISH', ARGV[2], event)
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, ARGV[1]) end
