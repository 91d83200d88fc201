package mobilize.chat;

import android.app.Application;

/** Holds the controller, so that the model and a running reply outlive an Activity that is rotated. */
public final class ChatApplication extends Application {
    private ChatController controller;
    private int activities;

    void onActivityCreated() {
        activities++;
    }

    /** Frees the model when the last Activity finishes. Android may destroy one after the next has started. */
    void onActivityDestroyed(boolean finishing) {
        if (--activities == 0 && finishing) {
            controller().close();
        }
    }

    ChatController controller() {
        if (controller == null) {
            controller = new ChatController(this);
        }
        return controller;
    }
}
