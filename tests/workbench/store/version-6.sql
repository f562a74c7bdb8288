-- What version 6 took out of a store.
DROP TRIGGER message_added;
DROP TRIGGER message_removed;
DROP TABLE message_index;
