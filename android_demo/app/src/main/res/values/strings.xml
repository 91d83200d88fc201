<?xml version="1.0" encoding="utf-8"?>
<resources>
    <string name="message_hint">Message</string>
    <string name="send">Send</string>
    <string name="stop">Stop the reply</string>
    <string name="think">Think</string>
    <string name="copy">Copy the answer</string>
    <string name="copied">Copied</string>
    <string name="new_chat">New chat</string>
    <string name="new_chat_question">Delete this chat and start a new one?</string>
    <string name="pick">Choose a bundle</string>
    <string name="use_gpu">Use the GPU</string>
    <string name="load_anyway">Load anyway</string>
    <string name="try_again">Try again</string>
    <string name="privacy">Privacy policy</string>
    <string name="report">Report this reply</string>
    <string name="report_question">This sends your message and the reply to the maker of this app. The rest of the chat stays here.</string>
    <string name="report_comment">What is wrong with it?</string>
    <string name="reported">Your report was sent. Thank you.</string>
    <string name="report_failed">The report can\'t be sent. Check the network, and try again.</string>

    <string name="empty_title">Ask anything</string>
    <string name="empty_text">The model runs on this phone, and nothing that you type leaves it.</string>
    <string name="empty_text_with_reports">The model runs on this phone. Nothing that you type leaves it, unless you report a reply.</string>
    <string name="subtitle">%1$s · %2$s</string>
    <string name="context_used">%1$,d / %2$,d tokens</string>
    <string name="context_spoken">%1$,d of %2$,d tokens of context used</string>
    <string name="message_spoken">You said: %1$s</string>
    <string name="thinking">Thinking…</string>
    <string name="thought">Thought</string>
    <string name="show_thought">Show the thought</string>
    <string name="hide_thought">Hide the thought</string>
    <string name="tool_call">%1$s(%2$s) → %3$s</string>
    <string name="answering">Answering</string>
    <string name="speed">%1$.1f tokens/s</string>
    <string name="first_token">first token in %1$.2f s</string>
    <string name="stopped">Stopped</string>
    <string name="no_answer">The model gave no answer.</string>
    <string name="cut_short">The context filled up here.</string>
    <string name="did_not_fit">This message doesn\'t fit in what is left of the context.</string>

    <string name="assembling">Setting up the model. This happens once, and takes %1$s of storage.</string>
    <string name="copying">Copying the model…</string>
    <string name="loading">Loading the model. The first time takes longest.</string>
    <string name="context_full">The context of %1$,d tokens is full. Start a new chat to go on.</string>
    <string name="no_bundle">There is no model here yet. Copy %1$s to this phone, then choose it.</string>
    <string name="low_ram">This model may not fit.</string>
    <string name="load_interrupted">This model may be too much for this phone.</string>
    <string name="load_failed">The model can\'t be loaded.</string>
    <string name="pick_failed">That file can\'t be used.</string>
    <string name="gpu_failed">The GPU can\'t run this model here, so it runs on the CPU.</string>
    <string name="chat_unread">The saved chat can\'t be read.</string>
    <string name="chat_unsaved">This chat can\'t be saved.</string>
</resources>
