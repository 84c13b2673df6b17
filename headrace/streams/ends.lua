-- KEYS: streams' states. Returns for each its last seq if it has ended, -1 if it is open, -2 if it is unknown.
local ends = {}
for i, state in ipairs(KEYS) do
  local last, done = unpack(redis.call('HMGET', state, 'last', 'done'))
  ends[i] = done and tonumber(last) or last and -1 or -2
end
return ends
