package mobilize.chat;

import android.app.Activity;
import android.app.AlertDialog;
import android.content.ActivityNotFoundException;
import android.content.Intent;
import android.net.Uri;
import android.os.Build;
import android.os.Bundle;
import android.os.Handler;
import android.os.Looper;
import android.text.Editable;
import android.text.TextWatcher;
import android.view.MenuItem;
import android.view.View;
import android.widget.EditText;
import android.widget.ImageButton;
import android.widget.Switch;
import android.widget.TextView;
import android.widget.Toolbar;
import java.util.concurrent.atomic.AtomicBoolean;
import mobilize.android.Backend;
import mobilize.chat.State.Phase;

/** Shows the controller's state, and passes on what the user does. It keeps no state of its own. */
public final class ChatActivity extends Activity implements View.OnClickListener, Toolbar.OnMenuItemClickListener {
    private static final int PICK_REQUEST = 1;
    /** The screen is redrawn no more often than this, to leave the CPU to the model. */
    private static final long DRAW_EVERY_MS = 50;

    private final Handler main = new Handler(Looper.getMainLooper());
    private final AtomicBoolean drawingDue = new AtomicBoolean();
    private final Runnable onChange = () -> {
        if (!drawingDue.getAndSet(true)) {
            main.postDelayed(this::draw, DRAW_EVERY_MS);
        }
    };
    private ChatApplication app;
    private ChatController controller;
    private Toolbar toolbar;
    private EditText input;
    private Switch think;
    private ImageButton action;

    @Override
    protected void onCreate(Bundle saved) {
        super.onCreate(saved);
        app = (ChatApplication) getApplication();
        app.onActivityCreated();
        controller = app.controller();
        setContentView(R.layout.chat);
        if (Build.VERSION.SDK_INT >= 30) {
            EdgeToEdge.apply(getWindow(), findViewById(R.id.screen));
        }
        toolbar = findViewById(R.id.toolbar);
        input = findViewById(R.id.input);
        think = findViewById(R.id.think);
        action = findViewById(R.id.action);
        toolbar.inflateMenu(R.menu.chat);
        toolbar.getMenu().findItem(R.id.pick).setVisible(getResources().getBoolean(R.bool.offers_picker));
        toolbar.getMenu().findItem(R.id.privacy).setVisible(!getString(R.string.privacy_url).isEmpty());
        if (Report.isOffered(this)) {
            ((TextView) findViewById(R.id.empty_text)).setText(R.string.empty_text_with_reports);
        }
        toolbar.setOnMenuItemClickListener(this);
        for (int id : new int[] {R.id.action, R.id.notice_pick, R.id.notice_load, R.id.notice_new_chat}) {
            findViewById(id).setOnClickListener(this);
        }
        input.addTextChangedListener(new TextWatcher() {
            @Override
            public void beforeTextChanged(CharSequence text, int start, int count, int after) {}

            @Override
            public void onTextChanged(CharSequence text, int start, int before, int count) {}

            @Override
            public void afterTextChanged(Editable text) {
                showAction(controller.state());
            }
        });
    }

    @Override
    protected void onStart() {
        super.onStart();
        controller.addListener(onChange);
        controller.open();
        draw();
    }

    @Override
    protected void onStop() {
        controller.removeListener(onChange);
        super.onStop();
    }

    @Override
    protected void onDestroy() {
        app.onActivityDestroyed(isFinishing());
        super.onDestroy();
    }

    @Override
    public void onClick(View view) {
        if (view != action) {
            act(view.getId());
        } else if (controller.state().phase == Phase.REPLYING) {
            controller.stop();
        } else if (!draft().isEmpty()) {
            controller.send(draft(), think.isChecked());
            input.setText("");
        }
    }

    @Override
    public boolean onMenuItemClick(MenuItem item) {
        act(item.getItemId());
        return true;
    }

    private void act(int id) {
        if (id == R.id.pick || id == R.id.notice_pick) {
            Intent pick = new Intent(Intent.ACTION_OPEN_DOCUMENT).addCategory(Intent.CATEGORY_OPENABLE).setType("*/*");
            startActivityForResult(pick, PICK_REQUEST);
        } else if (id == R.id.use_gpu) {
            controller.chooseBackend(controller.state().backend == Backend.GPU ? Backend.CPU : Backend.GPU);
        } else if (id == R.id.notice_load) {
            controller.goOn();
        } else if (id == R.id.notice_new_chat) {
            controller.newChat();
        } else if (id == R.id.new_chat) {
            confirmNewChat();
        } else if (id == R.id.privacy) {
            showPrivacyPolicy();
        }
    }

    private void showPrivacyPolicy() {
        String url = getString(R.string.privacy_url);
        try {
            startActivity(new Intent(Intent.ACTION_VIEW, Uri.parse(url)));
        } catch (ActivityNotFoundException e) { // The phone has no browser.
            new AlertDialog.Builder(this).setTitle(R.string.privacy).setMessage(url).show();
        }
    }

    @Override
    protected void onActivityResult(int request, int result, Intent data) {
        if (request == PICK_REQUEST && result == RESULT_OK && data != null && data.getData() != null) {
            controller.open(); // The process may have been ended while the picker was up.
            controller.pick(new PickedDocument(getApplicationContext().getContentResolver(), data.getData()));
        }
    }

    private void confirmNewChat() {
        new AlertDialog.Builder(this)
                .setMessage(R.string.new_chat_question)
                .setNegativeButton(android.R.string.cancel, null)
                .setPositiveButton(R.string.new_chat, (dialog, button) -> controller.newChat())
                .show();
    }

    private String draft() {
        return input.getText().toString().trim();
    }

    private void draw() {
        drawingDue.set(false);
        State state = controller.state();
        boolean loaded = state.phase == Phase.READY || state.phase == Phase.REPLYING;
        boolean resting = state.phase == Phase.READY || state.phase == Phase.WAITING;
        String subtitle = state.model == null ? "" : getString(R.string.subtitle, state.name, state.backend);
        if (!subtitle.equals(toolbar.getSubtitle())) {
            toolbar.setSubtitle(subtitle);
        }
        toolbar.getMenu().findItem(R.id.new_chat).setVisible(!state.turns.isEmpty());
        toolbar.getMenu().findItem(R.id.use_gpu)
                .setVisible(state.model != null && state.model.backends.size() > 1)
                .setChecked(state.backend == Backend.GPU);

        Views.show(findViewById(R.id.empty), state.turns.isEmpty());
        ((TranscriptView) findViewById(R.id.transcript)).show(state.turns);
        ((NoticeView) findViewById(R.id.notice)).show(state);
        findViewById(R.id.screen).setKeepScreenOn(!resting);

        Views.show(think, state.model != null && state.model.thinks);
        TextView context = findViewById(R.id.context);
        int used = state.contextTokens();
        Views.setText(context, loaded ? getString(R.string.context_used, used, state.model.context) : "");
        context.setContentDescription(loaded ? getString(R.string.context_spoken, used, state.model.context) : null);
        showAction(state);
    }

    private void showAction(State state) {
        boolean replying = state.phase == Phase.REPLYING;
        action.setImageResource(replying ? R.drawable.stop : R.drawable.send);
        action.setContentDescription(getString(replying ? R.string.stop : R.string.send));
        action.setEnabled(replying || (state.phase == Phase.READY && !draft().isEmpty()));
    }
}
