-- The notices that webhooks have yet to get, by when each is due. notices.py packs them.
local outbox = prefix .. 'issues:outbox'
local NOTICE_SIZE = 160
