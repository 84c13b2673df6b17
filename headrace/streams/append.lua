-- Appends events to many streams' logs, and publishes them.
-- KEYS: state, log and ids of each stream.
-- ARGV: the TTL of an open and of a finished stream; then for each stream its channel, attempt
--       token, first seq, ids offset, ids, text length, whether it ends, event count and events.
-- Returns each stream's last seq, or -1 where the attempt is no longer the stream's writer.
local lasts, at = {}, 3
for k = 1, #KEYS, 3 do
  local state, log, ids = KEYS[k], KEYS[k + 1], KEYS[k + 2]
  local channel, attempt, first, ids_offset, new_ids, text_length, ends, count = unpack(ARGV, at, at + 7)
  first, count = tonumber(first), tonumber(count)
  local owner, last, done, turn = unpack(redis.call('HMGET', state, 'attempt', 'last', 'done', 'turn'))
  if owner ~= attempt and last and not done then
    local own_turn, replica = attempt:match('^(%d+) %x+ (.*)$')
    if tonumber(own_turn) > tonumber(turn or 0) then  -- Redis has rolled the claim back
      redis.call('HSET', state, 'attempt', attempt, 'turn', own_turn, 'replica', replica)
      owner = attempt
    end
  end
  last = owner == attempt and tonumber(last) or -1

  -- A script does not roll back, so a write is checked whole before any of it is applied.
  if last >= 0 and not done and first <= last + 1 then
    if first + count - 1 > last then
      for seq = last + 1, first + count - 1 do
        local event = ARGV[at + 8 + seq - first]
        redis.call('XADD', log, string.format('%d-0', seq + 1), 'event', event)
        redis.call('PUBLISH', channel, event)
      end
      last = first + count - 1
      redis.call('HSET', state, 'last', last, 'text_length', text_length)
    end
    -- A stream that emits no tokens notices no rollback. What is left is a prefix, which is enough.
    if #new_ids > 0 and redis.call('STRLEN', ids) >= tonumber(ids_offset) then
      redis.call('SETRANGE', ids, ids_offset, new_ids)
    end
    if ends == '1' then redis.call('HSET', state, 'done', 1) end
    for _, key in ipairs({state, log, ids}) do
      redis.call('EXPIRE', key, ends == '1' and ARGV[2] or ARGV[1])
    end
  end
  lasts[#lasts + 1] = last
  at = at + 8 + count
end
return lasts
